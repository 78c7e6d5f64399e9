"""graph.py VERTICES EDGES: components, cores and distances of a random graph, by igraph."""

import random
import sys

import igraph

random.seed(1)
graph = igraph.Graph.Erdos_Renyi(n=int(sys.argv[1]), m=int(sys.argv[2]))
print(len(graph.connected_components()), max(graph.coreness()), graph.eccentricity([0, 1]))
