"""The names that slime's plug-ins import. compat/modules.py loads this folder as the package `slime`."""
