"""Tables, curves and a page, from the records of runs."""
