//! The flags of `shardline quantize`. They reach Python as a `QuantizeJob`.

use super::{
    flags::HubFlags,
    settings::{invalid, model_source},
};
use crate::{
    failure::Failure,
    proto::control::{ModelOptions, QuantizeJob},
};
use bytesize::ByteSize;
use clap::{Args, builder::BoolishValueParser, value_parser};

#[derive(Args)]
pub struct QuantizeFlags {
    /// A hub id, a folder, or DeepSpeed's JSON list of model-parallel parts
    #[arg(value_name = "MODEL")]
    model: String,
    /// A new or empty folder, or one in which the same command was interrupted
    #[arg(value_name = "OUT")]
    out: String,
    /// `rtn` rounds to the nearest code, and needs no calibration
    #[arg(long, default_value = "gptq", value_parser = ["gptq", "awq", "rtn"])]
    method: String,
    /// 2, 3, 4 or 8; AWQ has only 4
    #[arg(long, default_value_t = 4, value_name = "B")]
    bits: u32,
    /// Inputs that share a scale, or -1 for all [default: 128]
    #[arg(long, alias = "groupsize", value_name = "G")]
    group_size: Option<i32>,
    /// Group GPTQ's inputs by the size of their activations
    #[arg(long, overrides_with = "no_act_order")]
    act_order: bool,
    /// Give each group a zero point of its own, as AWQ always does
    #[arg(long)]
    asymmetric: bool,
    /// GPTQ's damping, as a share of the inputs' mean square [default: 0.01]
    #[arg(long, alias = "damping", value_name = "SHARE")]
    percdamp: Option<f64>,
    /// A text file, or JSON Lines with `text` or `messages` [default: the model writes its own]
    #[arg(long, value_name = "FILE")]
    calibration: Option<String>,
    /// How many samples to calibrate on [default: 128 from a file, or 32 of the model's own]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=65_536))]
    samples: Option<u32>,
    /// Tokens in a sample [default: 512 from a file, or 256 of the model's own]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(4..=1_048_576))]
    seq_len: Option<u32>,
    /// `auto` takes a GPU if there is one
    #[arg(long, env = "SHARDLINE_DEVICE", default_value = "auto", value_parser = ["auto", "cpu", "cuda"])]
    device: String,
    /// The maximum memory of all our processes together, such as 1536MiB [default: what is free]
    #[arg(long, env = "SHARDLINE_MAX_CPU_MEMORY", value_name = "SIZE", value_parser = bytes)]
    max_cpu_memory: Option<u64>,
    /// A hub id, folder or tokenizer.json to take the tokenizer from
    #[arg(long, env = "SHARDLINE_TOKENIZER")]
    tokenizer: Option<String>,
    /// Quantize the weights as they are, although a PEFT adapter is stored with them
    #[arg(long, env = "SHARDLINE_IGNORE_ADAPTER", value_parser = BoolishValueParser::new())]
    ignore_adapter: bool,
    #[command(flatten)]
    pub hub: HubFlags,

    // The rest are TGI's.
    #[arg(long, hide = true, ignore_case = true)]
    #[arg(value_parser = ["TRACE", "DEBUG", "INFO", "SUCCESS", "WARNING", "ERROR", "CRITICAL"])]
    pub logger_level: Option<String>,
    #[arg(long, hide = true)]
    upload_to_model_id: Option<String>,
    #[arg(long, hide = true)]
    no_act_order: bool,
    #[arg(long, hide = true, overrides_with = "json_output")]
    no_json_output: bool,
    #[arg(long, hide = true, overrides_with = "trust_remote_code")]
    no_trust_remote_code: bool,
}

impl QuantizeFlags {
    pub fn into_job(self) -> Result<QuantizeJob, Failure> {
        if let Some(cause) = self.complaint() {
            return Err(invalid(cause));
        }
        Ok(QuantizeJob {
            model: Some(model_source(&self.model, &self.hub)),
            model_options: Some(ModelOptions {
                trust_remote_code: self.hub.trust_remote_code,
                ignore_adapter: self.ignore_adapter,
                ..ModelOptions::default()
            }),
            out: self.out,
            method: self.method,
            bits: self.bits,
            group_size: self.group_size,
            act_order: self.act_order,
            asymmetric: self.asymmetric,
            percdamp: self.percdamp,
            calibration: self.calibration,
            samples: self.samples,
            seq_len: self.seq_len,
            device: Some(self.device).filter(|device| device != "auto"),
            max_cpu_memory: self.max_cpu_memory,
            tokenizer: self.tokenizer,
        })
    }

    fn complaint(&self) -> Option<String> {
        let Self { method, bits, .. } = self;
        let idle = [
            ("act-order", self.act_order && method != "gptq"),
            ("percdamp", self.percdamp.is_some() && method != "gptq"),
            ("samples", self.samples.is_some() && method == "rtn"),
        ];
        Some(if self.model.is_empty() || self.out.is_empty() {
            "the model and the output folder both need a name".into()
        } else if ![2, 3, 4, 8].contains(bits) {
            format!("`--bits` is {bits}, but must be 2, 3, 4 or 8")
        } else if method == "awq" && *bits != 4 {
            format!("`--bits` is {bits}, but AWQ's layout has only 4")
        } else if let Some(size) = self.group_size.filter(|&size| size != -1 && (size < 8 || size % 8 != 0)) {
            format!("`--group-size` is {size}, but must be -1 or a multiple of 8, such as 32, 64 or 128")
        } else if let Some(share) = self.percdamp.filter(|share| !(0.0..=1.0).contains(share)) {
            format!("`--percdamp` is {share}, but must be from 0 to 1")
        } else if let Some(size) = self.max_cpu_memory.filter(|&size| size < 1_000_000) {
            format!("`--max-cpu-memory` is only {size} bytes: sizes have a unit, as in 1536MiB")
        } else if self.upload_to_model_id.is_some() {
            "`--upload-to-model-id` is not supported: upload the output folder with `hf upload`".into()
        } else {
            let (flag, _) = idle.into_iter().find(|&(_, is_idle)| is_idle)?;
            format!("`--{flag}` has no meaning for `--method {method}`")
        })
    }
}

fn bytes(size: &str) -> Result<u64, String> {
    size.parse::<ByteSize>().map(|size| size.0)
}
