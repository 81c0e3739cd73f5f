"""Opens files, folders, buckets and the hub's data sets as rows."""
