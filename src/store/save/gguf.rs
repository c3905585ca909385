//! The choices that a write makes so that llama.cpp runs the GGUF file.

use super::SaveOptions;
use super::warn::few;
use crate::dtype::DType;
use crate::error::Result;
use crate::format::gguf::llama;
use crate::format::{Format, TensorSpec};
use crate::store::Store;

impl SaveOptions {
    /// These options as they apply to a file of `format` whose tensors come from `source`.
    pub(crate) fn adapted(&self, format: Format, source: Option<&Store>) -> Self {
        let mut options = self.clone();
        if format != Format::Gguf {
            return options;
        }
        match source {
            Some(source) if source.format() == Format::Gguf => {
                let catalog = source.catalog();
                let mut specs = (0..catalog.len()).map(|index| catalog.entry(index).spec());
                options.source_fits_llama_cpp = Some(specs.all(|spec| check(&spec).is_ok()));
            }
            Some(_) => options.metadata = llama::with_standard_types(&self.metadata),
            None => {}
        }
        if let Some(dtype) = self.float_dtype {
            llama::set_file_type(&mut options.metadata, dtype);
        }
        options
    }

    /// The dtype that `tensor` is converted to in a file of `format`, if it holds real numbers.
    pub(crate) fn float_dtype_for(&self, format: Format, tensor: &TensorSpec) -> Option<DType> {
        let is_model = format == Format::Gguf && llama::is_model(&self.metadata);
        let dtype = self.float_dtype?;
        Some(if is_model { llama::float_dtype_for(tensor, dtype) } else { dtype })
    }

    /// Refuses the names and shapes that llama.cpp would, unless the model is for another program.
    pub(super) fn check_llama_limits(&self, specs: &[TensorSpec]) -> Result<()> {
        match self.source_fits_llama_cpp {
            Some(false) => {}
            None if llama::is_model(&self.metadata) => {
                let beyond = specs.iter().filter(|spec| check(spec).is_err());
                if let Some(names) = few(beyond.map(TensorSpec::name)) {
                    log::warn!(
                        target: "tensorfile",
                        "llama.cpp will refuse the file, for the long names or many axes of {names}"
                    );
                }
            }
            _ => specs.iter().try_for_each(check)?,
        }
        Ok(())
    }
}

fn check(spec: &TensorSpec) -> Result<()> {
    llama::check_limits(spec.name(), spec.shape()).map_err(|error| error.in_tensor(spec.name()))
}
