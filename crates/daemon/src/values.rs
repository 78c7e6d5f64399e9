//! Reads the values of the settings.

use pagefit_linux::users;
use pagefit_types::code::Threshold;
use pagefit_types::{Budget, Percent, parse_duration, parse_stall_limit};
use serde::{Deserialize, Deserializer, de::Error};
use std::fmt::Display;
use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

fn parsed<'de, D: Deserializer<'de>, T, E: Display>(
    from: D,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<T, D::Error> {
    parse(&String::deserialize(from)?).map_err(D::Error::custom)
}

pub fn budget<'de, D: Deserializer<'de>, T: From<Budget>>(from: D) -> Result<T, D::Error> {
    parsed(from, Budget::from_user).map(T::from)
}

pub fn threshold<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Threshold>, D::Error> {
    let text = match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text,
        number => number.to_string(),
    };
    let threshold: Threshold = text.trim().parse().map_err(D::Error::custom)?;
    Ok((threshold < Threshold::OFF).then_some(threshold))
}

pub fn duration<'de, D: Deserializer<'de>, T: From<Duration>>(from: D) -> Result<T, D::Error> {
    parsed(from, parse_duration).map(T::from)
}

pub fn stall_limit<'de, D: Deserializer<'de>, T: From<Duration>>(from: D) -> Result<T, D::Error> {
    parsed(from, parse_stall_limit).map(T::from)
}

pub fn interval<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let is_fit = |time: &Duration| (100..=3_600_000).contains(&time.as_millis());
    Some(duration(from)?).filter(is_fit).ok_or(D::Error::custom("give from 100ms to 1h"))
}

pub fn pressure<'de, D: Deserializer<'de>>(from: D) -> Result<Percent, D::Error> {
    let is_fit = |share: &Percent| *share <= Percent::whole(100);
    Some(parsed(from, Percent::from_str)?).filter(is_fit).ok_or(D::Error::custom("give up to 100%"))
}

pub fn services<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    let count = Some(usize::deserialize(from)?).filter(|count| (1..=128).contains(count));
    count.ok_or(D::Error::custom("give from 1 to 128"))
}

pub fn address<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SocketAddr>, D::Error> {
    parsed(from, |text| match text.trim() {
        off if off.eq_ignore_ascii_case("off") => Ok(None),
        text => text
            .parse()
            .map(Some)
            .or(Err("give an IP address and a port such as 127.0.0.1:9477, or off")),
    })
}

pub fn user<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u32>, D::Error> {
    let unknown = "/etc/passwd has no such user; for one that is listed elsewhere, give uid";
    parsed(from, |name| {
        users::find(|user| user.name == name.trim()).map(|user| Some(user.id)).ok_or(unknown)
    })
}
