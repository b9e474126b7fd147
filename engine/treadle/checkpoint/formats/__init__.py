"""The files that weights come in. Each reader gives `Stored` tensors."""
