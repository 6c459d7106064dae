"""The models that read images: their towers, and how an image becomes patches and tokens."""
