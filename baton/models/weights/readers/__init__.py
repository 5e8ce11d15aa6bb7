"""One module for each kind of weight file. Each is a `WeightReader`, and is found by being here."""
