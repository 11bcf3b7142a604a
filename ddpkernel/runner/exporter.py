"""`jupyter nbconvert --to torchrun`."""

from typing import Any

from nbconvert.exporters.exporter import Exporter
from nbconvert.utils.exceptions import ConversionException
from traitlets import default

from ddpkernel.protocol.errors import UsageError
from ddpkernel.runner.export import to_script


class TorchrunExporter(Exporter):
    export_from_notebook = "Script for torchrun"
    output_mimetype = "text/x-python"

    @default("file_extension")
    def _python(self) -> str:
        return ".py"

    def from_notebook_node(self, nb: Any, resources: Any = None, **options: Any) -> Any:
        notebook, resources = super().from_notebook_node(nb, resources, **options)
        try:
            script, remarks = to_script(notebook, f"{resources['metadata']['name']}.py")
        except UsageError as error:
            raise ConversionException(str(error)) from None
        for remark in remarks:
            self.log.warning(remark)
        return script, resources
