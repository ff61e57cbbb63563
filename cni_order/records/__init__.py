"""What each ADD did, on disk: the model, its format, the store and its locks."""
