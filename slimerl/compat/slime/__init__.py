"""The names that slime's plug-ins import."""
