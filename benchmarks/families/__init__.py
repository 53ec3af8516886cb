"""One module for each family of workloads. Each defines FAMILIES."""
