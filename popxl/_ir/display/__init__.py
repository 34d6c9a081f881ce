"""An Ir as a listing, as Graphviz text and as HTML."""
