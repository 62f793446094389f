//! Importing and exporting mongodump's formats.
