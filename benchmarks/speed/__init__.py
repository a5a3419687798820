"""dltoolkit beside its peers and a bare limit. Each module has one workload; `make bench` runs them."""
