from quickthaw import hookimpl


@hookimpl
def quickthaw_sources() -> dict[str, str]:
    return {"file": f"{__name__}.local:SOURCE", "hf": f"{__name__}.hub:SOURCE"}
