//! Under a custom runner, the compiler drops every `#[test]` function in silence. An attribute of
//! another name would leave that trap open, so this one takes the name over.

use proc_macro::TokenStream;

/// Registers a function as a `crate::Test`.
#[proc_macro_attribute]
pub fn test(_: TokenStream, function: TokenStream) -> TokenStream {
    let words = function.clone().into_iter().map(|token| token.to_string());
    let name = words.skip_while(|word| word != "fn").nth(1).expect("#[test] needs a function");
    let entry = format!(
        r#"inventory::submit!(crate::Test {{ path: concat!(module_path!(), "::{name}"), run: {name} }});"#
    );
    function.into_iter().chain(entry.parse::<TokenStream>().unwrap()).collect()
}
