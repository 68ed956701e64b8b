from quickthaw import hookimpl


@hookimpl
def quickthaw_formats() -> dict[str, str]:
    return {"safetensors": f"{__name__}.safetensors:FORMAT", "uqff": f"{__name__}.uqff:FORMAT"}
