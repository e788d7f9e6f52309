"""What users hand in: images, task lists, datasets, class names and files."""
