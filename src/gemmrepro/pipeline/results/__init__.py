"""The Parquet files, and the runs that they are made from."""
