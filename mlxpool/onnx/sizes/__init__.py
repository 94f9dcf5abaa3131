"""Calling a model at other batch and image sizes than its file declares."""
