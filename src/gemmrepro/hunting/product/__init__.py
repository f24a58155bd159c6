"""What is particular to a matrix product in a hunt. operation.py joins the other files, so start there."""
