"""One module for each library. Each runs in the environment that has its library."""
