"""Its presence says that FlashInfer needs no compiler."""
