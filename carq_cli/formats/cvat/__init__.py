"""CVAT 1.1 XML, in its dialects for images and for video."""
