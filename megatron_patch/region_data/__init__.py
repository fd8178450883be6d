"""Images with boxes, masks and phrases, for any task: the records, their dialect, and the public datasets."""
