"""The loader. Each file imports only those before it.

batching, indices, ranks, samplers          how many rows, and which
sources, table, arguments, dataset, share   the data, and what one rank keeps of it
order, lengths, cursor, epochs              an epoch's rows, the position, and the two together
prefetch, iterator, trainers, state         taking an epoch's batches, and what is saved
stream, loader                              the public classes
"""
