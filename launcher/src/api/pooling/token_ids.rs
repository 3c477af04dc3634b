//! Inputs that come as token ids. In OpenAI's API those are `cl100k_base`'s, which is what LangChain sends whatever
//! the model. In vLLM's they are the model's own. Taking one for the other would give a meaningless embedding.

use crate::{
    api::{
        Job,
        error::{ApiError, Result},
        tokenizing::Wanted,
    },
    text::cl100k,
};

/// Whether all these lists are in the model's own tokens. If not, they are OpenAI's.
pub fn are_the_models(job: &Job, lists: &[Vec<u32>]) -> Result<bool> {
    let (start, closing) = job.text.vocabulary.frame();
    // A model that frames each text was trained with the frame, so ids without it cannot be meant for it.
    if !start.is_empty() || !closing.is_empty() {
        let is_framed = |ids: &Vec<u32>| ids.starts_with(start) && ids.ends_with(closing);
        return Ok(lists.iter().all(is_framed));
    }
    if lists.iter().flatten().any(|&id| id >= job.model_vocabulary) {
        return Ok(false);
    }
    for ids in lists {
        let again = job.place("input", &job.decode(ids)?, false, Wanted::All)?;
        if !again.iter().map(|(id, _)| id).eq(ids) {
            return Err(unclear());
        }
    }
    Ok(true)
}

/// A client that cuts a long text into lists may cut a character in two.
pub fn openai_text(job: &Job, ids: &[u32]) -> Result<String> {
    let tokens = ids.iter().map(|&id| cl100k::token(id)).collect::<Option<Vec<_>>>().ok_or_else(unclear)?;
    let _text = job.reserve(4 * tokens.iter().map(|token| token.len()).sum::<usize>())?;
    Ok(String::from_utf8_lossy(&tokens.concat()).into())
}

fn unclear() -> ApiError {
    let complaint = "holds token ids that the model's tokenizer would not give. Send text instead. \
        LangChain does so with check_embedding_ctx_length=False";
    ApiError::invalid("input", complaint)
}
