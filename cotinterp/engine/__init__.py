"""Running a model. No other room knows how that is done."""
