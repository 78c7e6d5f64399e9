"""vectors.py COUNT DIMENSIONS: builds an hnswlib index of random vectors, and searches it."""

import sys

import hnswlib
import numpy

count, dimensions = map(int, sys.argv[1:])
vectors = numpy.random.default_rng(1).random((count, dimensions), numpy.float32)
index = hnswlib.Index("l2", dimensions)
index.init_index(count, M=8, ef_construction=16)
index.add_items(vectors, num_threads=1)
print(index.knn_query(vectors[: count // 4], num_threads=1)[0].sum())
