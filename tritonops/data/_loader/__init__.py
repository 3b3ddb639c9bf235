"""The loader. Each file imports only those before it.

batching, indices, ranks, samplers   how many rows, and which
table, dataset, share                the data, and what one rank keeps of it
order, cursor, epochs                an epoch's rows, the position, and the two together
iterator, trainers, stream           the ways to take batches
state, loader                        what is saved, and the public class
"""
