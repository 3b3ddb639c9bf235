"""The loader. Its files, roughly from the bottom up:

batching, indices, ranks, samplers           how many rows, and which
sources, make_fields, photos, moving         the data on the host, and its way to the device
table, arguments, dataset, rank_data         the data as a whole, and what one rank keeps of it
order, lengths, mixture, checksums           an epoch's rows, and whether two loaders have the same
cursor, epochs                               the position, and the rows that follow from it
prefetch, accelerate, iterator, trainers     taking an epoch's batches
host_draws, stream_reader, options, state    the streams' position, changing options, and saving
stream, loader                               the public classes
"""
