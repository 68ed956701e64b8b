from quickthaw import hookimpl


@hookimpl
def quickthaw_stores() -> dict[str, str]:
    return {"file": f"{__name__}.folder:FolderStore", "s3": f"{__name__}.s3:S3Store"}
