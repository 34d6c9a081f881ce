"""Shows a Profile: as text, as a web page and as a trace. Users reach it through the Profile's methods."""
