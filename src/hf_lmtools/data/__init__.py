"""Reading users' files, making the sides that they lack, and batching rows."""
