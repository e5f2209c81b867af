"""Reading question files and label sheets as people save them."""
