"""Loading and saving of networks, from files and the Hugging Face hub."""
