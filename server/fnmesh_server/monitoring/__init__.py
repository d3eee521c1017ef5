"""What an operator sees: metrics, logs of calls, the status RPC, probes and the status page.

Calls only add to plain counters. All else is worked out when somebody asks, and the libraries for HTTP are
imported only by a coordinator that serves it.
"""
