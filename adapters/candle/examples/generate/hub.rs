//! Finds a model's folder, and fills it from the Hugging Face hub if need be.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use candle_core::{Error, Result, bail};
use weftline_candle::Checkpoint;

const INDEX: &str = "model.safetensors.index.json";
/// How long the hub may send nothing.
const SILENCE: Duration = Duration::from_secs(300);

/// The folder of `model`, which is a folder already or else a name on the hub.
pub fn folder(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    if Path::new(model).exists() || model.split('/').count() > 2 || !model.split('/').all(is_plain_name) {
        bail!("{model:?} is neither a folder nor a name on the hub, such as OWNER/MODEL");
    }
    download(model)
        .map_err(|cause| Error::msg(format!("{model} is no folder, and downloading it failed: {cause}")))
}

fn is_plain_name(name: &str) -> bool {
    name.starts_with(char::is_alphanumeric) && name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn download(model: &str) -> Result<PathBuf> {
    let usual_home = || Some(std::env::home_dir()?.join(".cache/huggingface"));
    let Some(home) = variable("HF_HOME").map(PathBuf::from).or_else(usual_home) else {
        bail!("there is no home folder; set HF_HOME");
    };
    let folder = home.join("weftline").join(model);
    fs::create_dir_all(&folder).map_err(|cause| Error::from(cause).with_path(&folder))?;
    // Ranks that share the folder take turns, so the first downloads and the others find its files. The system
    // releases the lock if its holder dies.
    let turn = File::create(folder.join(".lock")).and_then(|file| file.lock().map(|()| file));
    let _turn = turn.map_err(|cause| Error::from(cause).with_path(&folder))?;

    let hub = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
    let agent = ureq::builder()
        .timeout_read(SILENCE)
        .redirect_auth_headers(ureq::RedirectAuthHeaders::SameHost)
        .build();
    let get = |name: &str| -> Result<()> {
        let (path, unfinished) = (folder.join(name), folder.join(".unfinished"));
        if !is_plain_name(name) {
            bail!("the index lists {name:?}, which is not a plain file name");
        }
        if path.exists() {
            return Ok(());
        }
        let request = agent.get(&format!("{}/{model}/resolve/main/{name}", hub.trim_end_matches('/')));
        let authorise = |request: ureq::Request, token: &String| {
            request.set("Authorization", &format!("Bearer {}", token.trim()))
        };
        let response = token.iter().fold(request, authorise).call().map_err(Error::msg)?;
        eprintln!("downloading {}", path.display());
        // A file gets its name only once it is whole.
        let save = || {
            let mut file = File::create(&unfinished)?;
            io::copy(&mut response.into_reader(), &mut file)?;
            file.sync_all()?;
            fs::rename(&unfinished, &path)
        };
        save().map_err(|cause| Error::msg(format!("{name}: {cause}")))
    };
    get("config.json")?;
    get("tokenizer.json")?;
    if !folder.join(INDEX).exists() {
        get("model.safetensors").or_else(|error| get(INDEX).map_err(|_| error))?;
    }
    if folder.join(INDEX).exists() {
        Checkpoint::files_in_index(folder.join(INDEX))?.iter().try_for_each(|name| get(name))?;
    }
    Ok(folder)
}
