"""The adapters beside the frameworks that they replace. The tests share these set-ups."""
