//! What the launcher needs of the operating system: ports, signals, folders, the log and Python.

pub mod log;
pub mod pid1;
pub mod port;
pub mod python;
pub mod resources;
mod signals;
mod socket_folder;

pub use port::Port;
pub use signals::Signals;
pub use socket_folder::SocketFolder;
