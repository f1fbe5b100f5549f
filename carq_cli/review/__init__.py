"""`carq review`: a local HTTP server over `editing`, and its web page."""
