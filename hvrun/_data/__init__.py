"""Shards of data, and the Parquet loader. No framework is imported unless the data is its."""
