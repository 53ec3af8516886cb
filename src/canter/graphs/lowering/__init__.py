"""From a tape's operations to loops and products. Importing this registers every rule."""

from canter.graphs.lowering import adam, indexing, norms, pointwise, products, random, reductions
from canter.graphs.lowering.builder import Builder
