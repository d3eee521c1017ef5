"""The decision forests of YDF and TF-DF, which the extra `forests` runs."""
