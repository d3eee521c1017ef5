"""The values that are not plain arrays: tensor lists, and the states of tables and large variables."""
