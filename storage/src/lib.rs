//! Object stores, and Tidemark's repository on them.
