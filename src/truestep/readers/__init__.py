"""From users' files to records: formats/ gives rows of cells, layouts/ finds their fields, reading.py is the way in."""
