"""What runs beside the GPU: jobs in, files out. Needs only NumPy and ml_dtypes."""
