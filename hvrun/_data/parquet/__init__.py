"""Read Parquet with pyarrow, which every module here may import."""
