"""A web page to try a bridge and the likelihood."""
