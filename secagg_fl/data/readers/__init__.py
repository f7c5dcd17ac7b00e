"""A reader for each format. Importing one registers it."""

from secagg_fl.data.readers import arrays, csv, database, excel, images, parquet, readstat  # noqa: F401
