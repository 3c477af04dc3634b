//! Decodes `cl100k_base`, the tokens of OpenAI's embedding models. LangChain sends those in place of text.

/// All tokens' bytes, and where each begins in them, as a little-endian `u32`. `build.rs` writes both.
const BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/cl100k.bytes"));
const OFFSETS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/cl100k.offsets"));

/// Gives `None` for an id that is no ordinary token.
pub fn token(id: u32) -> Option<&'static [u8]> {
    let offset =
        |index: usize| OFFSETS.as_chunks().0.get(index).map(|&bytes| u32::from_le_bytes(bytes) as usize);
    Some(&BYTES[offset(id as usize)?..offset(id as usize + 1)?])
}

#[test]
fn the_table_is_openais() {
    let text: Vec<_> = [15339, 1917, 0].into_iter().flat_map(|id| token(id).unwrap()).copied().collect();
    assert_eq!(text, b"hello world!");
    assert!(token(100_255).is_some() && token(100_256).is_none() && token(u32::MAX).is_none());
}
