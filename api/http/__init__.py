"""What every route relies on: authentication, errors, paging, uploads and downloads."""
