"""The file formats behind `popxl_addons.weights` and `TaskSession`."""
